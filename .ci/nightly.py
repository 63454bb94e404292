"""The nightly gate, `bench nightly`, as a script. Run it with the Python that has bench."""

from bench.cli.nightly import nightly

if __name__ == "__main__":
    nightly()
