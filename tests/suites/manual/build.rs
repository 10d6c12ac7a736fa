//! Makes each page of the manual a doc comment, so that its snippets are doctests.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    println!("cargo::rerun-if-changed={}", root.join("docs").display());
    let mut pages = vec!["README.md".to_owned(), "resilience-macros/src/resilient.md".to_owned()];
    for folder in ["docs", "docs/guide", "docs/reference"] {
        for entry in fs::read_dir(root.join(folder))? {
            pages.push(format!("{folder}/{}", entry?.file_name().display()));
        }
    }
    let module = |page: &String| {
        let name = page.strip_suffix(".md")?.to_lowercase().replace(['-', '/'], "_");
        Some(format!("#[doc = include_str!({:?})]\nmod {name} {{}}\n", root.join(page)))
    };
    let out = env::var_os("OUT_DIR").unwrap_or_default();
    fs::write(Path::new(&out).join("manual.rs"), pages.iter().filter_map(module).collect::<String>())
}
