"""Tests that run on compiled PTX: `make test-compiled`. CI takes those that are not slow."""
