"""The packages live under three roots, which pyproject.toml cannot say without listing every subpackage."""

from setuptools import find_packages, setup

setup(
    packages=["mams_core", *find_packages("patches"), *find_packages("tools")],
    package_dir={
        "mams_core": "mams_core",
        "mams_patches": "patches/mams_patches",
        "mams": "tools/mams",
        "mams_tools": "tools/mams_tools",
    },
    package_data={"": ["py.typed", "*.json", "*.toml", "series/*", "templates/*"]},
)
