"""The report on a period that a lead sends upwards: goodput, money lost, lemons and response times."""
