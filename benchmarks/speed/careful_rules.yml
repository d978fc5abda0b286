# The "careful" pack of benchmarks/scorecard/static_rules.py, in PromQL.
groups:
  - name: careful
    interval: 30s
    rules:
      - alert: Xid
        expr: |
          changes(DCGM_FI_DEV_XID_ERRORS[1m]) > 0 and (
            DCGM_FI_DEV_XID_ERRORS == 48 or DCGM_FI_DEV_XID_ERRORS == 62 or DCGM_FI_DEV_XID_ERRORS == 64
            or DCGM_FI_DEV_XID_ERRORS == 74 or DCGM_FI_DEV_XID_ERRORS == 79 or DCGM_FI_DEV_XID_ERRORS >= 94)
      - alert: MemoryErrors
        expr: |
          increase(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL[1m]) > 0
          or DCGM_FI_DEV_ROW_REMAP_PENDING > 0 or DCGM_FI_DEV_ROW_REMAP_FAILURE > 0
      - alert: Overheating
        expr: DCGM_FI_DEV_GPU_TEMP >= DCGM_FI_DEV_SLOWDOWN_TEMP
      - alert: Throttling
        # Bit 0x08, or either of 0x40 and 0x80.
        expr: DCGM_FI_DEV_CLOCKS_EVENT_REASONS % 16 >= 8 or DCGM_FI_DEV_CLOCKS_EVENT_REASONS % 256 >= 64
        for: 5m
      - alert: MemoryLeak
        expr: predict_linear(DCGM_FI_DEV_FB_USED[1h], 3600) >= DCGM_FI_DEV_FB_TOTAL
        for: 15m
      - alert: IdleHolding
        expr: DCGM_FI_DEV_GPU_UTIL{pod!=""} == 0
        for: 30m
      - alert: Hang
        expr: |
          DCGM_FI_DEV_GPU_UTIL > 95 and DCGM_FI_DEV_MEM_COPY_UTIL < 5 and DCGM_FI_DEV_POWER_USAGE < 160
          and DCGM_FI_DEV_SM_CLOCK > 1400 and DCGM_FI_PROF_PCIE_TX_BYTES < 3e8 and DCGM_FI_PROF_PCIE_RX_BYTES < 3e8
        for: 110s
      - alert: Imbalance
        expr: |
          DCGM_FI_PROF_SM_ACTIVE{hpc_job!=""}
          < on (hpc_job) group_left 0.75 * avg by (hpc_job) (DCGM_FI_PROF_SM_ACTIVE{hpc_job!=""})
        for: 10m
      - alert: PcieReplays
        expr: |
          increase(DCGM_FI_DEV_PCIE_REPLAY_COUNTER[1m])
          > ceil(0.48 * DCGM_FI_DEV_PCIE_LINK_WIDTH * 2 ^ (clamp_min(DCGM_FI_DEV_PCIE_LINK_GEN, 3) - 3))
      - alert: NodeSilent
        expr: up == 0
        for: 5m
      - alert: GpuLost
        expr: count by (instance) (DCGM_FI_DEV_GPU_TEMP) < count by (instance) (DCGM_FI_DEV_GPU_TEMP offset 5m)
