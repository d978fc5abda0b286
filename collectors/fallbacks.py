"""By metric, the reading that stands in for it where a source lacks it."""

FALLBACKS = {
    "power_limit_w": "requested_power_limit_w",
    # Only its rate is judged, which either count gives.
    "ecc_corrected": "ecc_aggregate_corrected",
}
