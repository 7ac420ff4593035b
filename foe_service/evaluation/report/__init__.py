"""The report: findings as plain data, plots of them, and the page that words them."""
