"""Getting into an upstream script: running it, its flags, and stand-ins for packages that it imports."""
