//! The JSON Schema of a file, from the option table.

use serde_json_lenient::{Map, Value, json};

use super::pascal_case;
use super::reader::{NAMED, SIZE};
use crate::base::failures::Detail;
use crate::options::{Group, Key, Kind, MAX_NAME};
use crate::registry::section;

pub(super) fn generate() -> String {
    let mut sections = Map::new();
    let mut definitions = Map::new();
    sections.insert("$schema".to_owned(), json!({ "type": "string" }));
    sections.insert(pascal_case::SECTION.to_owned(), json!({ "type": "object" }));
    sections.insert("defaults".to_owned(), policy(false));
    for kind in NAMED {
        let entry = if kind == Group::Policy { policy(true) } else { nameless(kind) };
        sections.insert(
            section(kind).to_owned(),
            json!({ "type": TABLE, "propertyNames": name(), "additionalProperties": entry }),
        );
    }
    let switch = |detail: Detail| (detail.name().to_owned(), json!({ "type": "boolean", "description": detail.doc() }));
    sections.insert(Detail::SECTION.to_owned(), table(Detail::ALL.map(switch).into_iter().collect()));
    for group in groups() {
        definitions.insert(group.name().to_owned(), table(group.keys().map(option).collect()));
    }
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Settings for the resilience crate",
        "type": TABLE,
        "properties": sections,
        "if": { "required": [pascal_case::SECTION] },
        "else": { "propertyNames": { "enum": sections.keys().collect::<Vec<_>>() } },
        "definitions": definitions,
    });
    format!("{schema:#}\n")
}

/// A YAML key with nothing under it is an empty table.
const TABLE: [&str; 2] = ["object", "null"];

fn groups() -> impl Iterator<Item = Group> {
    Group::ALL.into_iter().filter(|group| *group != Group::Policy)
}

fn table(properties: Map<String, Value>) -> Value {
    json!({ "type": TABLE, "properties": properties, "additionalProperties": false })
}

fn name() -> Value {
    json!({ "type": "string", "minLength": 1, "maxLength": MAX_NAME, "not": { "pattern": r"^\s|\s$" } })
}

fn reference(group: Group) -> Value {
    json!({ "$ref": format!("#/definitions/{}", group.name()) })
}

fn nameless(group: Group) -> Value {
    json!({ "allOf": [reference(group)], "propertyNames": { "not": { "const": "name" } } })
}

/// The defaults are as a policy, but name nothing.
fn policy(names: bool) -> Value {
    let options = Group::Policy.keys().filter(|key| names || *key != Key::EXTENDS).map(option);
    let groups = groups().map(|group| {
        let mut forms = vec![if names || !group.is_state() { reference(group) } else { nameless(group) }];
        forms.push(json!({ "const": true }));
        forms.extend((names && group.is_state()).then(|| option(Key::name_of(group)).1));
        (group.name().to_owned(), json!({ "anyOf": forms }))
    });
    table(options.chain(groups).collect())
}

fn option(key: Key) -> (String, Value) {
    let spec = key.spec();
    let token = json!({ "type": "string", "pattern": "^[A-Za-z0-9._-]+$" });
    let mut forms = vec![match spec.kind {
        Kind::Count { min, max } => json!({ "type": "integer", "minimum": min, "maximum": max }),
        Kind::Ratio => json!({ "type": "number", "exclusiveMinimum": 0, "maximum": 1 }),
        Kind::Fraction => json!({ "type": "number", "minimum": 0, "maximum": 1 }),
        Kind::Factor => json!({ "type": "number", "minimum": 1 }),
        Kind::Duration | Kind::DurationOrZero | Kind::DurationOrForever => {
            json!({ "type": "string", "pattern": "^ *[0-9]" })
        }
        Kind::CountOrForever => json!({ "type": "integer", "minimum": 0, "maximum": u32::MAX }),
        Kind::Flag => json!({ "type": "boolean" }),
        Kind::Choice(words) => json!({ "enum": words }),
        Kind::Name => name(),
        Kind::Statuses => json!({ "type": "array", "items": { "type": "integer", "minimum": 100, "maximum": 599 } }),
        Kind::Methods => json!({ "type": "array", "items": token }),
        Kind::Header => token,
    }];
    let may_be_forever = matches!(spec.kind, Kind::CountOrForever | Kind::DurationOrForever);
    forms.extend(may_be_forever.then(|| json!({ "const": crate::options::FOREVER })));
    forms.extend(spec.can_be_off().then(|| json!({ "const": false })));
    forms.extend((key == SIZE).then(|| json!({ "type": "string", "pattern": "^[0-9]" })));
    let mut schema = if forms.len() == 1 { forms.remove(0) } else { json!({ "anyOf": forms }) };
    schema["description"] = spec.doc.trim().into();
    (spec.name.to_owned(), schema)
}
