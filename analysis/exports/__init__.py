"""A run's events for other programs: CSV for spreadsheets, and a trace for Perfetto."""
