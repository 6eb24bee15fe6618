"""The parts of headlines.py."""
