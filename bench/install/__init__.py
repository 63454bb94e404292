"""Builds and installs Horovod against a current torch."""
