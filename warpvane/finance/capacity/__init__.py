"""Planning: demand forecasts, idle hours and sizing. `plan.make_plan` computes, and `printing` prints."""
