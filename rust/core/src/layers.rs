//! Keeps the crate's top-level modules in order: each may name only the modules below it.
//!
//! This is a unit test, because a test in `tests/` would have all the kernels compiled a second time.

use std::fs;
use std::path::{Path, PathBuf};

/// The modules from the top down. Those that share a line may not name each other.
const LAYERS: &[&[&str]] = &[
    &["engine"],
    &["verify"],
    &["schedule"],
    &["draft"],
    &["survival", "grammar"],
    &["model"],
    &["checkpoint"],
    &["backend"],
    &["error", "replacement"],
];

fn level_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

/// Returns the file or folder of each top-level module, with the module's name.
fn top_level_modules() -> Vec<(String, PathBuf)> {
    let paths = entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let modules = paths.filter(|path| path.is_dir() || is_rust(path));
    let named = modules.map(|path| (path.file_stem().unwrap().to_string_lossy().into_owned(), path));
    named.filter(|(name, _)| name != "lib" && name != "layers").collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn is_rust(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "rs")
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match path.is_dir() {
        true => entries(&path).flat_map(rust_files).collect(),
        false => is_rust(&path).then_some(path).into_iter().collect(),
    }
}

/// Returns the first name of every path that starts with `crate::`, outside comments.
fn names_from_crate_root(source: &str) -> Vec<String> {
    let lines: Vec<_> = source.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code)).collect();
    let code = lines.join("\n");
    let paths = code.split("crate::").skip(1);
    let starts = paths.flat_map(|path| path.strip_prefix('{').map_or(vec![path], group_members));
    starts.map(|start| start.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()).collect()
}

/// Given the text after an import's opening brace, returns the text from the start of each of its direct members.
fn group_members(group: &str) -> Vec<&str> {
    let (mut members, mut nesting) = (vec![group], 0);
    for (index, c) in group.char_indices() {
        match c {
            '{' => nesting += 1,
            '}' if nesting == 0 => break,
            '}' => nesting -= 1,
            ',' if nesting == 0 => members.push(&group[index + 1..]),
            _ => {}
        }
    }
    members
}

#[test]
fn every_module_has_a_layer() {
    let mut found: Vec<_> = top_level_modules().into_iter().map(|(name, _)| name).collect();
    let mut listed = LAYERS.concat();
    found.sort();
    found.dedup();
    listed.sort();
    assert_eq!(found, listed, "LAYERS must list exactly the modules in src/");
}

#[test]
fn modules_name_only_those_below_them() {
    let mut faults = Vec::new();
    for (module, path) in top_level_modules() {
        let Some(own_level) = level_of(&module) else { continue };
        for file in rust_files(path) {
            for name in names_from_crate_root(&fs::read_to_string(&file).unwrap()) {
                if name != module && level_of(&name).is_some_and(|level| level <= own_level) {
                    faults.push(format!("{} names crate::{name}, which is not below {module}", file.display()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "move the shared code down, or pass plain data:\n{}", faults.join("\n"));
}

#[test]
fn grouped_imports_are_read_and_comments_are_not() {
    let source = "
        use crate::{
            draft::{Draft, model},
            engine
        };
        /// See [`crate::verify`].
        fn f(_: crate::backend::Dtype) {} // crate::schedule
    ";
    assert_eq!(names_from_crate_root(source), ["draft", "engine", "backend"]);
}
