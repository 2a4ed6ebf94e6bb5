"""The Optuna loop, confirmation and the budget."""
