"""The interactive panels, as a Jupyter widget and as a page that stands alone."""
