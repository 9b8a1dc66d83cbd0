"""The timeouts and intervals of delivery that a destination can observe."""

from datetime import timedelta

# A report fails if it is still unsent, or still uncommitted, after this time.
DELIVERY_TIMEOUT = timedelta(days=7)

ASSOCIATION_IDLE_TIMEOUT_SECONDS = 1.0  # Lets consecutive reports reuse one association.
# The limit is low, so that the backlog is sent soon after an outage ends.
MAX_RECONNECT_DELAY_SECONDS = 8.0
MAX_REPORT_RETRY_DELAY_SECONDS = 12.0  # For a report that the destination keeps deferring.

# An unanswered storage commitment request is repeated after a delay that doubles each time.
INITIAL_COMMITMENT_DELAY_SECONDS = 30.0
MAX_COMMITMENT_DELAY_SECONDS = 6 * 3600.0

PROBE_INTERVAL_SECONDS = 40.0  # Detects an outage within a minute while no report is due.
OUTAGE_PROBE_INTERVAL_SECONDS = 4.0  # Applies while the destination is down.
