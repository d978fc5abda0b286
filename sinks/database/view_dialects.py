"""The pieces of the views' SQL that Postgres and SQLite spell differently."""


class Postgres:
    revisions = (
        # OFFSET keeps the planner from parsing the event again for each column.
        "outbox o CROSS JOIN LATERAL (SELECT CAST(o.event AS jsonb) AS event OFFSET 0) parsed"
    )
    event = "parsed.event"
    nodes = "ARRAY(SELECT jsonb_array_elements_text(i.state -> 'nodes'))"
    pods = "ARRAY(SELECT jsonb_array_elements_text(i.state -> 'pods'))"
    lost_gpu_hours = "(SELECT SUM(CAST(value AS numeric)) FROM jsonb_each_text(i.state -> 'lost_gpu_hours'))"
    xid_codes = """ARRAY(
        SELECT DISTINCT CAST(line ->> 'code' AS integer) FROM jsonb_array_elements(i.state -> 'xids') line
        WHERE line #>> '{device,pci}' = g.pci ORDER BY 1
    )"""
    faults = "jsonb_array_elements(i.state -> 'faults') entry(value)"
    node_incident_ids = "ARRAY(SELECT jsonb_array_elements_text(c.incident_ids))"
    run_nodes = "ARRAY(SELECT jsonb_object_keys(a.attempt -> 'gpus') ORDER BY 1)"
    run_pods = "ARRAY(SELECT jsonb_object_keys(a.attempt -> 'pods') ORDER BY 1)"
    run_gpus = (
        "ARRAY(SELECT jsonb_array_elements_text(jsonb_path_query_array(a.attempt, '$.gpus.*[*].ref.uuid')))"
    )
    blamed_nodes = "ARRAY(SELECT jsonb_array_elements_text(a.verdict -> 'blamed_nodes'))"
    to_object = "jsonb_object_agg"

    def field(self, document: str, path: str) -> str:
        return f"({document} #>> '{{{path.replace('.', ',')}}}')"

    def instant(self, document: str, path: str) -> str:
        return self.field(document, path)

    def typed(self, kind: str, expression: str) -> str:
        return f"CAST({expression} AS {kind})"


class Sqlite(Postgres):
    revisions = "outbox o"
    event = "o.event"
    nodes = "json_extract(i.state, '$.nodes')"
    pods = "COALESCE(json_extract(i.state, '$.pods'), '[]')"
    lost_gpu_hours = "(SELECT SUM(value) FROM json_each(i.state, '$.lost_gpu_hours'))"
    xid_codes = """(
        SELECT json_group_array(code) FROM (
            SELECT DISTINCT json_extract(value, '$.code') AS code FROM json_each(i.state, '$.xids')
            WHERE json_extract(value, '$.device.pci') = g.pci ORDER BY 1
        )
    )"""
    faults = "json_each(i.state, '$.faults') entry"
    node_incident_ids = "c.incident_ids"
    run_nodes = (
        "(SELECT json_group_array(key) FROM (SELECT key FROM json_each(a.attempt, '$.gpus') ORDER BY 1))"
    )
    run_pods = (
        "(SELECT json_group_array(key) FROM (SELECT key FROM json_each(a.attempt, '$.pods') ORDER BY 1))"
    )
    run_gpus = """(
        SELECT json_group_array(json_extract(gpu.value, '$.ref.uuid'))
        FROM json_each(a.attempt, '$.gpus') node, json_each(node.value) gpu
        WHERE json_extract(gpu.value, '$.ref.uuid') IS NOT NULL
    )"""
    blamed_nodes = "COALESCE(json_extract(a.verdict, '$.blamed_nodes'), '[]')"
    to_object = "json_group_object"

    def field(self, document: str, path: str) -> str:
        return f"json_extract({document}, '$.{path.replace('.0', '[0]').replace('.1', '[1]')}')"

    def instant(self, document: str, path: str) -> str:
        """In the form of the tables' own times, so that the two compare."""
        return f"strftime('%Y-%m-%d %H:%M:%f000', {self.field(document, path)})"

    def typed(self, kind: str, expression: str) -> str:
        return f"CAST({expression} AS REAL)" if kind == "numeric" else expression
