"""Stand-ins for packages that several upstreams import. Each does the real job or raises when used."""
