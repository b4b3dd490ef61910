"""What users ask for: sweeps, searches, comparisons, captures and exports."""
