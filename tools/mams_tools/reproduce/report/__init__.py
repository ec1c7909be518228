"""From the predictions of finished runs to tables in four formats."""
