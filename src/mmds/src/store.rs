//! The JSON document, and its size limit.

use std::fmt::{self, Display};

use serde_json::{Map, Value};

/// What the host has published.
#[derive(Debug)]
pub struct Store {
    document: Value,
    was_put: bool,
    limit_bytes: usize,
}

/// Why the store has stayed as it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreError {
    /// The document would pass the limit.
    TooLarge {
        /// The bytes that it would take as compact JSON.
        size: usize,
        /// The bytes that it may take.
        limit: usize,
    },
    /// There is no document to patch.
    Empty,
}

impl Display for StoreError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { size, limit } => write!(
                formatter,
                "the metadata would take {size} bytes, and the limit is {limit}"
            ),
            Self::Empty => formatter.write_str("there is no metadata to patch yet"),
        }
    }
}

impl std::error::Error for StoreError {}

impl Store {
    /// An empty store that holds at most `limit_bytes` of compact JSON.
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            document: Map::new().into(),
            was_put: false,
            limit_bytes,
        }
    }

    /// Replaces the document.
    pub fn put(&mut self, document: Value) -> Result<(), StoreError> {
        let (size, limit) = (document.to_string().len(), self.limit_bytes);
        if size > limit {
            return Err(StoreError::TooLarge { size, limit });
        }
        self.document = document;
        self.was_put = true;
        Ok(())
    }

    /// Applies a JSON merge patch (RFC 7396).
    pub fn patch(&mut self, patch: Value) -> Result<(), StoreError> {
        if !self.was_put {
            return Err(StoreError::Empty);
        }
        self.put(merged(self.get(), patch))
    }

    /// A copy of the document, which is `{}` before the first [`put`](Self::put).
    pub fn get(&self) -> Value {
        self.document.clone()
    }

    /// The part of the document that a JSON pointer names.
    pub(crate) fn find(&self, pointer: &str) -> Option<&Value> {
        self.document.pointer(pointer)
    }
}

fn merged(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch;
    };
    let mut members = match target {
        Value::Object(members) => members,
        _ => Map::new(),
    };
    for (key, change) in changes {
        let old = members.remove(&key).unwrap_or_default();
        if !change.is_null() {
            members.insert(key, merged(old, change));
        }
    }
    members.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_new_store_reads_as_an_empty_object_and_takes_no_patch() {
        let mut store = Store::new(100);
        assert_eq!(store.patch(json!({"a": 1})), Err(StoreError::Empty));
        assert_eq!(store.get(), json!({}));
    }

    #[test]
    fn a_patch_merges_objects_replaces_the_rest_and_deletes_with_null() {
        let mut store = Store::new(100);
        store
            .put(json!({"a": {"b": 1, "c": 2}, "list": [1, 2], "text": "x", "kept": null}))
            .unwrap();
        store
            .patch(json!({"a": {"b": null, "d": 3}, "list": [null], "text": {"e": null}}))
            .unwrap();
        assert_eq!(
            store.get(),
            json!({"a": {"c": 2, "d": 3}, "list": [null], "text": {}, "kept": null})
        );
    }

    #[test]
    fn a_change_past_the_limit_leaves_the_document_alone() {
        let mut store = Store::new(9);
        store.put(json!({"a": "b"})).unwrap();
        let refusal = Err(StoreError::TooLarge { size: 10, limit: 9 });
        assert_eq!(store.put(json!({"a": "bc"})), refusal);
        assert_eq!(store.patch(json!({"a": "bc"})), refusal);
        assert_eq!(store.get(), json!({"a": "b"}));
    }
}
