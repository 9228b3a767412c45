//! Imports point one way: a module uses only the modules that come after it in its crate's list.

use std::fs;
use std::path::{Path, PathBuf};

const COLLECTIX: &str = "fuzz launch status driver api bootstrap actor progress gpu transport store telemetry net runtime device buffer platform error secret codec deadline";
const CORE: &str =
    "fuzz recording engine membership detector group collective dispatch p2p rma transfer mux connection";

/// What `lib.rs` re-exports from each module of `collectix`, beyond types that come from other crates.
const REEXPORTS: [(&str, &str); 3] = [
    (
        "api",
        "Atom Blocking BlockingSymmetric Builder DeviceSymmetric Group Inbox Signal Sparse Strided Symmetric Work init local untyped",
    ),
    ("buffer", "Buffer BufferMut Elements ElementsMut ForeignBuffer SharedBuffer"),
    ("error", "Error ErrorKind Result"),
];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then_some(path)),
    }
}

/// The first name of each path that starts with `crate::`, outside comments and tests.
fn imports(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let first_name =
        |path: &str| path.trim().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
    let names = |path: &str| match path.strip_prefix('{') {
        Some(list) => list[..list.find('}').unwrap()].split(',').map(first_name).collect(),
        None => vec![first_name(path)],
    };
    code.split("crate::").skip(1).flat_map(names).collect()
}

/// A module that is not listed counts as coming after all that are.
fn upward_imports(krate: &str, order: &str) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(krate).join("src");
    let level = |module: &str| order.split(' ').position(|name| name == module).unwrap_or(usize::MAX);
    let is_test = |file: &PathBuf| {
        ["tests", "fuzz", "conformance"]
            .iter()
            .any(|word| file.strip_prefix(&root).unwrap().to_string_lossy().contains(word))
    };
    let mut found = Vec::new();
    for file in sources(root.clone()).into_iter().filter(|file| !is_test(file) && !file.ends_with("lib.rs")) {
        let relative = file.strip_prefix(&root).unwrap();
        let module = Path::new(relative.iter().next().unwrap()).file_stem().unwrap().to_string_lossy();
        for name in imports(&file) {
            let owner = REEXPORTS.iter().find(|(_, names)| names.split(' ').any(|listed| listed == name));
            if level(owner.map_or(&name, |(owner, _)| owner)) < level(&module) {
                found.push(format!("{} uses {name}", relative.display()));
            }
        }
    }
    found
}

#[test]
fn the_runtime_imports_one_way() {
    assert_eq!(upward_imports("collectix", COLLECTIX), [""; 0]);
}

#[test]
fn the_core_imports_one_way() {
    assert_eq!(upward_imports("collectix-core", CORE), [""; 0]);
}

#[test]
fn an_upward_import_is_found() {
    assert!(
        upward_imports("collectix", "progress api")
            .contains(&format!("{} uses progress", Path::new("api").join("work.rs").display()))
    );
}
