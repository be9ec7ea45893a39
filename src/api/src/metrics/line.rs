//! The text of one report. It is written directly, since a tree of all its fields would slow a boot.

use std::fmt::Write;

use jumpjack_error::{Error, Result};
use jumpjack_telemetry::Counts;
use serde_json::{Map, Value};

/// Every line repeats the properties, and must still fit in a FIFO. A request's body has the same limit.
const MAX_PROPERTIES_BYTES: usize = 51_200;

/// The fields that name a line's source, as JSON. Each has a comma before it.
#[derive(Debug, Default)]
pub(crate) struct Labels(String);

impl Labels {
    pub fn new(id: Option<&str>, properties: Option<Map<String, Value>>) -> Result<Self> {
        let mut text = id.map_or_else(String::new, |id| format!(",\"id\":{}", Value::from(id)));
        if let Some(properties) = properties {
            if let Some((key, _)) = properties.iter().find(|(_, value)| !value.is_string()) {
                let cause = format!("the metrics' property \"{key}\" is not a string");
                return Err(Error::new(cause).help("put its value in quotes"));
            }
            let json = Value::Object(properties).to_string();
            let length = json.len();
            if length > MAX_PROPERTIES_BYTES {
                return Err(Error::new(format!(
                    "the metrics' properties take {length} bytes, and the limit is {MAX_PROPERTIES_BYTES}"
                ))
                .help("give fewer or shorter ones"));
            }
            let _ = write!(text, ",\"properties\":{json}");
        }
        Ok(Self(text))
    }
}

pub(super) struct Line(String);

impl Line {
    pub fn new(timestamp_ms: u64, Labels(labels): &Labels) -> Self {
        Self(format!("{{\"utc_timestamp_ms\":{timestamp_ms}{labels}"))
    }

    /// A key may hold a user's name for a device, so it is escaped.
    pub fn open_group(&mut self, key: &str) {
        self.separate();
        let _ = write!(self.0, "{}:{{", Value::from(key));
    }

    pub fn close_group(&mut self) {
        self.0.push('}');
    }

    /// The field's name is given in two parts.
    pub fn field(&mut self, [start, end]: [&str; 2], count: u64) {
        self.separate();
        let _ = write!(self.0, "\"{start}{end}\":{count}");
    }

    pub fn group(&mut self, key: &str, counts: &Counts) {
        self.open_group(key);
        // The names are sorted, so those of a nested group come in a row.
        let mut open = None;
        for (&name, &count) in counts {
            let (nest, name) = (name.split_once('.')).map_or((None, name), |it| (Some(it.0), it.1));
            if nest != open {
                open.inspect(|_| self.close_group());
                open = nest.inspect(|nest| self.open_group(nest));
            }
            self.field([name, ""], count);
        }
        open.inspect(|_| self.close_group());
        self.close_group();
    }

    pub fn finish(self) -> String {
        self.0 + "}\n"
    }

    fn separate(&mut self) {
        if !self.0.ends_with('{') {
            self.0.push(',');
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_line_is_json_whatever_its_user_has_named() {
        let text = "\"},\n{\\";
        let properties = json!({text: text});
        let labels = Labels::new(Some("vm"), properties.as_object().cloned()).unwrap();
        let mut line = Line::new(7, &labels);
        line.group(text, &[("a.x", 1), ("a.y", 2), ("b.x", 3), ("c", 4)].into());
        line.group("last", &[("a", 5), ("z.x", 6)].into());
        let line = line.finish();
        assert_eq!(line.lines().count(), 1);
        assert_eq!(
            serde_json::from_str::<Value>(&line).unwrap(),
            json!({
                "utc_timestamp_ms": 7, "id": "vm", "properties": properties,
                text: {"a": {"x": 1, "y": 2}, "b": {"x": 3}, "c": 4},
                "last": {"a": 5, "z": {"x": 6}},
            })
        );
    }
}
