"""What each page shows, as blocks that the dashboard and the HTML report both draw."""
