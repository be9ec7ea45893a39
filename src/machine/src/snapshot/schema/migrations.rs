//! From the body of an earlier format to today's, one format at a time.
//!
//! The steps work on JSON and name no type of the schema, so they never change once they are written.

use serde_json::{Value, json};

/// The states in a body of format `version`, the latest first. Gives nothing for a damaged one.
pub(crate) fn migrate(body: Value, version: u32) -> Option<Vec<Value>> {
    let states = match version {
        1 => format_1_to_2(body)?,
        2 => vec![body],
        // Format 4 only adds to format 3.
        _ => return Some(vec![body]),
    };
    states.into_iter().map(format_2_to_3).collect()
}

/// A monitor that was killed as it replaced a snapshot left the former state inside the new one.
fn format_1_to_2(mut body: Value) -> Option<Vec<Value>> {
    let former = body.as_object_mut()?.remove("former");
    let former = former.filter(|state| !state.is_null());
    Some([body].into_iter().chain(former).collect())
}

/// Format 2 knew a virtio device by its place in the list, and mixed its transport's state with its own.
fn format_2_to_3(mut body: Value) -> Option<Value> {
    let devices = body.pointer_mut("/devices/virtio")?.take();
    let ids = |list: &str, field: &'static str| {
        let entries = body["setup"][list].as_array().into_iter().flatten();
        entries.filter_map(move |entry| entry[field].as_str())
    };
    let mut drives = ids("drives", "drive_id");
    let mut interfaces = ids("network-interfaces", "iface_id");
    let mut attached = Vec::new();
    for (slot, old) in devices.as_array()?.iter().enumerate() {
        let (kind, name) = match old["kind"].as_u64()? {
            1 => ("net", Some(interfaces.next()?)),
            2 => ("block", Some(drives.next()?)),
            4 => ("entropy", None),
            5 => ("balloon", None),
            19 => ("vsock", None),
            _ => return None,
        };
        let registers = &old["registers"];
        attached.push(json!({
            "id": name.map_or(kind.into(), |name| format!("{kind} {name}")),
            "core": {
                "status": registers["status"],
                "driver_features": registers["accepted_features"],
                "config_generation": registers["config_generation"],
                "queues": old["queues"],
                "device": {kind: old["device"]},
            },
            "transport": {"mmio": {
                "slot": slot,
                "device_features_select": registers["offered_page"],
                "driver_features_select": registers["accepted_page"],
                "queue_select": registers["selected_queue"],
                "interrupt_status": old["interrupt_status"],
            }},
        }));
    }
    drop((drives, interfaces));
    body.as_object_mut()?
        .insert("virtio".into(), attached.into());
    Some(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(stamp: u8) -> Value {
        let devices = [5, 2, 2, 1, 19].map(|kind| json!({"kind": kind}));
        let setup = json!({"drives": [{"drive_id": "root"}, {"drive_id": "data"}], "network-interfaces": [{"iface_id": "eth0"}]});
        json!({"stamp": stamp, "setup": setup, "devices": {"virtio": devices}})
    }

    #[test]
    fn each_device_gets_the_id_and_the_slot_that_its_place_gave_it() {
        let state = migrate(body(0), 2).unwrap().remove(0);
        let place = |it: &Value| {
            format!(
                "{} {}",
                it["transport"]["mmio"]["slot"],
                it["id"].as_str().unwrap()
            )
        };
        assert_eq!(
            state["virtio"]
                .as_array()
                .unwrap()
                .iter()
                .map(place)
                .collect::<Vec<_>>(),
            [
                "0 balloon",
                "1 block root",
                "2 block data",
                "3 net eth0",
                "4 vsock"
            ]
        );
    }

    #[test]
    fn both_states_of_a_file_in_format_1_are_migrated() {
        let mut both = body(1);
        both["former"] = body(0);
        let expected = [1, 0]
            .map(|stamp| migrate(body(stamp), 2).unwrap())
            .concat();
        assert_eq!(migrate(both, 1), Some(expected));
    }
}
