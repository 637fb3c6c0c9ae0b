"""Step time and its phases, compilations, and profiles."""
