"""One adapter for each framework. Importing one loads that framework, and no other."""
