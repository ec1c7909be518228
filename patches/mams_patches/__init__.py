"""Everything that touches a backbone. Importing it installs no hook."""
