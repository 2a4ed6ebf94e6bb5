"""The table from the runs, and the table and trials in the forms that leave attntune."""
