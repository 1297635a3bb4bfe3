name: none # Metrics are written to the run directory only; nothing leaves the machine.
