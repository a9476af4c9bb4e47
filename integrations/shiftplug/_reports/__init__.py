"""Tables, plots and results files, drawn from plain records."""
