"""The HTML report with its figures and tables. The entry point is `writer.write_report`."""
