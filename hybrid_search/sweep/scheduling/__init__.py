"""Trial schedulers, the Optuna study and the budget, which decide what a sweep trains next."""
