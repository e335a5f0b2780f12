//! No modules import each other in a cycle.
//!
//! A folder counts as one module to its siblings, and its files may use what its `mod.rs` defines. A crate's root has
//! no such freedom: it counts as a sibling of the crate's top modules. Test code is left out.

use std::collections::{BTreeMap, BTreeSet};

use syn::{Attribute, Item, UseTree, Visibility, visit::Visit};

use crate::source::{SourceFile, all_files, assert_none};

/// A path from the crate's root.
type ItemPath = Vec<String>;

/// What one file names in its own crate. Paths are as the file writes them.
#[derive(Default)]
struct Module {
    /// What each imported name stands for, so that others' paths can be followed through it.
    imports: BTreeMap<String, ItemPath>,
    uses: Vec<ItemPath>,
    /// The modules that it declares for tests only.
    test_modules: Vec<String>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    })
}

impl Module {
    fn import(&mut self, mut path: ItemPath, tree: &UseTree, is_re_export: bool) {
        let name = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_re_export);
            }
            UseTree::Group(group) => {
                for item in &group.items {
                    self.import(path.clone(), item, is_re_export);
                }
                return;
            }
            UseTree::Name(last) if last.ident == "self" => path.last().cloned(),
            UseTree::Name(last) => {
                path.push(last.ident.to_string());
                Some(last.ident.to_string())
            }
            UseTree::Rename(last) => {
                path.push(last.ident.to_string());
                Some(last.rename.to_string())
            }
            UseTree::Glob(_) => None,
        };
        if let Some(name) = name {
            self.imports.insert(name, path.clone());
        }
        if !is_re_export {
            self.uses.push(path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => {
                self.test_modules.push(module.ident.to_string())
            }
            Item::Use(import) => {
                self.import(Vec::new(), &import.tree, !matches!(import.vis, Visibility::Inherited));
            }
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.uses.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<ItemPath, Module>,
}

impl Crate {
    /// The module that defines what `path` names when it is written in `from`, or `None` if that is another crate's.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ItemPath> {
        let child = |module: &[String], name: &String| [module, std::slice::from_ref(name)].concat();
        let first = path.first()?;
        if !["crate", "self", "super"].contains(&first.as_str())
            && !self.modules.contains_key(&child(from, first))
        {
            return None;
        }
        let mut module = from.to_vec();
        for name in path {
            match name.as_str() {
                "crate" => module.clear(),
                "self" => {}
                "super" => module.truncate(module.len().saturating_sub(1)),
                _ if self.modules.contains_key(&child(&module, name)) => module.push(name.clone()),
                _ => {
                    return match self.modules.get(&module)?.imports.get(name) {
                        Some(imported) => self.resolve(&module, imported),
                        None => Some(module),
                    };
                }
            }
        }
        Some(module)
    }

    fn is_for_tests(&self, module: &[String]) -> bool {
        (0..module.len()).any(|depth| {
            self.modules
                .get(&module[..depth])
                .is_some_and(|parent| parent.test_modules.contains(&module[depth]))
        })
    }

    /// Which siblings each module imports.
    fn edges(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut edges: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (from, module) in self.modules.iter().filter(|(path, _)| !self.is_for_tests(path)) {
            for to in module.uses.iter().filter_map(|path| self.resolve(from, path)) {
                let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
                let is_within_folder = shared > 0 && shared == from.len().min(to.len());
                if *from == to || is_within_folder {
                    continue;
                }
                let sibling =
                    |path: &[String]| path.get(..=shared).map_or("the root".into(), |path| path.join("::"));
                edges.entry(sibling(from)).or_default().insert(sibling(&to));
            }
        }
        edges
    }

    /// Each import that is part of a cycle, as "a -> b".
    fn cyclic_imports(&self) -> Vec<String> {
        let edges = self.edges();
        let reaches = |start: &String, goal: &String| {
            let mut seen = BTreeSet::from([start]);
            let mut pending = vec![start];
            while let Some(module) = pending.pop() {
                pending.extend(edges.get(module).into_iter().flatten().filter(|next| seen.insert(next)));
            }
            seen.contains(goal)
        };
        let mut cyclic = Vec::new();
        for (from, imported) in &edges {
            cyclic.extend(imported.iter().filter(|to| reaches(to, from)).map(|to| format!("{from} -> {to}")));
        }
        cyclic
    }
}

/// By their folders.
fn crates(files: &[SourceFile]) -> BTreeMap<String, Crate> {
    let mut crates: BTreeMap<String, Crate> = BTreeMap::new();
    for file in files {
        let path = file.path.with_extension("");
        let Some((folder, within)) = path.to_str().unwrap().split_once("/src/") else { continue };
        let mut name: ItemPath = within.split('/').map(String::from).collect();
        if within == "lib" || within == "main" || within.ends_with("/mod") {
            name.pop();
        }
        let mut module = Module::default();
        module.visit_file(&file.syntax);
        crates.entry(folder.into()).or_default().modules.insert(name, module);
    }
    crates
}

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    let mut findings = Vec::new();
    for (folder, found) in crates(&all_files()) {
        findings.extend(found.cyclic_imports().iter().map(|import| format!("{folder}: cycle: {import}")));
    }
    assert_none(&findings);
}

#[test]
fn a_cycle_is_found_through_folders_re_exports_and_the_root() {
    let cyclic_imports = |sources: &[(&str, &str)]| {
        let parse = |(path, text): &(&str, &str)| SourceFile {
            path: format!("sample/src/{path}.rs").into(),
            syntax: syn::parse_file(text).unwrap(),
        };
        crates(&sources.iter().map(parse).collect::<Vec<_>>())["sample"].cyclic_imports()
    };
    let root = ("lib", "pub use b::B;");
    let folder = ("a/mod", "use self::inner::Inner; struct A;");
    let inner = ("a/inner", "use super::A; use crate::B;");
    assert_eq!(
        cyclic_imports(&[root, folder, inner, ("b", "fn f() { crate::a::g() }")]),
        ["a -> b", "b -> a"]
    );
    assert!(
        cyclic_imports(&[root, folder, inner, ("b", "#[cfg(test)] mod tests { use crate::a; }")]).is_empty()
    );
    let through_root = [("lib", "fn run() { b::run() }"), ("b", "use crate::Context;")];
    assert_eq!(cyclic_imports(&through_root), ["b -> the root", "the root -> b"]);
}
