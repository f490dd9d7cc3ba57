"""Classification and regression on a table of numbers, categories and dates."""
