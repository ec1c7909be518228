"""The packages live under three roots, which pyproject.toml cannot say without listing every subpackage."""

import tempfile

from setuptools import find_packages, setup

# A build/ folder left by an earlier version would add its modules to the installation, where some hide today's.
with tempfile.TemporaryDirectory() as build:
    setup(
        packages=["mams_core", *find_packages("patches"), *find_packages("tools")],
        package_dir={
            "mams_core": "mams_core",
            "mams_patches": "patches/mams_patches",
            "mams": "tools/mams",
            "mams_tools": "tools/mams_tools",
        },
        package_data={"": ["py.typed", "*.json", "*.toml", "series/*", "templates/*"]},
        options={"build": {"build_base": build}},
    )
