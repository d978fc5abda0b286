apiVersion: v2
name: warpvane
description: Streaming anomaly detector and cost ledger for GPU fleets
type: application
version: 0.1.0
appVersion: "0.1.0"
