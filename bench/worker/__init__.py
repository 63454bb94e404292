"""Code that runs inside a rank. It imports only numpy, torch and transformers."""
