"""The gate, the dashboard and exports. They read records, and import no torch."""
