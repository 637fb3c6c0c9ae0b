"""The report as one HTML file. Python chooses and thins the numbers, and plotly.js draws them."""
