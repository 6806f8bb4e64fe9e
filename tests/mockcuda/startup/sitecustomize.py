"""With this folder and the project's root on PYTHONPATH, every Python process finds the mock."""

from tests.mockcuda.installation import install

install()
