"""Other libraries' objects and files, as circuits and observables."""
