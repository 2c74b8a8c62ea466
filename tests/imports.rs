//! Enforces the code map of `ARCHITECTURE.md` on the source files. Code under `#[cfg(test)]` may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};

/// Each directory of `src/`, and the modules that it may import. The relation is transitive.
const LAYERS: &[(&str, &[&str])] = &[
    ("error", &[]),
    ("model", &["error"]),
    ("config", &["model"]),
    ("credentials", &["config"]),
    ("message", &["model"]),
    ("policy", &["config", "message"]),
    ("postgres", &["credentials"]),
    ("postgres::codec", &["model"]),
    ("kafka", &["credentials"]),
    ("registry", &["kafka"]),
    ("state", &["kafka"]),
    ("topic_scan", &["message", "registry"]),
    ("sequencer", &["policy", "postgres::codec"]),
    ("compare", &["policy", "postgres", "postgres::codec", "topic_scan"]),
    ("client", &["compare", "state"]),
    ("import", &["postgres"]),
    ("plan", &["client"]),
    ("verify", &["client"]),
    ("cutover", &["client"]),
    ("runtime", &["client", "sequencer"]),
    ("takeover", &["runtime", "verify"]),
    ("cli", &["takeover", "import", "plan", "verify", "cutover", "runtime"]),
];

/// A path from the crate root, without the leading `crate`.
type ItemPath = Vec<String>;

#[derive(Default)]
struct SourceModule {
    /// The path that each `use` declaration binds to a name.
    bindings: BTreeMap<String, ItemPath>,
    /// Every path in the code and in private `use` declarations. A re-export alone is no dependency.
    references: Vec<ItemPath>,
    children: Vec<String>,
    type_names: Vec<String>,
}

fn is_test_only(attributes: &[syn::Attribute]) -> bool {
    attributes
        .iter()
        .filter_map(|attribute| attribute.meta.require_list().ok())
        .any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

impl SourceModule {
    fn is_local_root(&self, segment: &String) -> bool {
        ["crate", "self", "super"].contains(&segment.as_str()) || self.children.contains(segment)
    }

    fn add_use_tree(&mut self, tree: &syn::UseTree, mut path: ItemPath, is_reexport: bool) {
        let (name, alias) = match tree {
            syn::UseTree::Path(prefix) => {
                path.push(prefix.ident.to_string());
                return self.add_use_tree(&prefix.tree, path, is_reexport);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use_tree(tree, path.clone(), is_reexport));
            }
            syn::UseTree::Glob(_) => return self.references.push(path),
            syn::UseTree::Name(leaf) => (&leaf.ident, None),
            syn::UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        if !is_reexport {
            self.references.push(path.clone());
        }
        self.bindings.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }
}

impl Visit<'_> for SourceModule {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_test_only(&item.attrs) {
            self.add_use_tree(&item.tree, Vec::new(), !matches!(item.vis, syn::Visibility::Inherited));
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        match &item.content {
            _ if is_test_only(&item.attrs) => {}
            Some(_) => visit::visit_item_mod(self, item),
            None => self.children.push(item.ident.to_string()),
        }
    }

    fn visit_item(&mut self, item: &syn::Item) {
        match item {
            syn::Item::Fn(syn::ItemFn { attrs, .. }) | syn::Item::Impl(syn::ItemImpl { attrs, .. })
                if is_test_only(attrs) =>
            {
                return;
            }
            syn::Item::Struct(syn::ItemStruct { ident, .. })
            | syn::Item::Enum(syn::ItemEnum { ident, .. })
            | syn::Item::Type(syn::ItemType { ident, .. })
            | syn::Item::Trait(syn::ItemTrait { ident, .. }) => self.type_names.push(ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A single segment may be a local variable, so it counts only if it is spelled as a type or a constant.
        let segments: ItemPath = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if segments.len() > 1 || segments[0].starts_with(char::is_uppercase) {
            self.references.push(segments);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let arguments = call.parse_body_with(Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated);
        arguments.iter().flatten().for_each(|argument| self.visit_expr(argument));
    }
}

/// The modules that have a file of their own.
struct SourceTree(BTreeMap<ItemPath, SourceModule>);

impl SourceTree {
    fn read_sources() -> Self {
        let mut modules = BTreeMap::new();
        let mut pending = vec![ItemPath::new()];
        while let Some(path) = pending.pop() {
            let stem = Path::new("src").join(path.join("/"));
            let candidates = [stem.with_extension("rs"), stem.join("mod.rs"), stem.join("lib.rs")];
            let source = candidates.iter().find_map(|file| fs::read_to_string(file).ok()).expect("a module's file");
            let mut module = SourceModule::default();
            module.visit_file(&syn::parse_file(&source).expect("valid Rust"));
            pending.extend(module.children.iter().map(|child| [&path[..], std::slice::from_ref(child)].concat()));
            modules.insert(path, module);
        }
        Self(modules)
    }

    /// Returns the module that defines `path` as seen from `scope`, following re-exports, or `None` for a path
    /// into another crate.
    fn resolve_path(&self, scope: &[String], path: &[String]) -> Option<ItemPath> {
        let Some((first, rest)) = path.split_first() else { return Some(scope.to_vec()) };
        let module = &self.0[scope];
        match first.as_str() {
            "crate" => self.resolve_path(&[], rest),
            "self" => self.resolve_path(scope, rest),
            "super" => self.resolve_path(&scope[..scope.len() - 1], rest),
            _ if module.children.contains(first) => self.resolve_path(&[scope, &path[..1]].concat(), rest),
            _ => match module.bindings.get(first) {
                Some(target) if module.is_local_root(&target[0]) => self.resolve_path(scope, &[target, rest].concat()),
                Some(_) => None,
                None => Some(scope.to_vec()),
            },
        }
    }

    /// Returns each module's dependencies, with one imported path for each as evidence.
    fn build_import_graph(&self) -> BTreeMap<String, BTreeMap<String, String>> {
        let list_dependencies = |scope: &ItemPath, module: &SourceModule| {
            let resolved = module.references.iter().filter_map(|path| Some((self.resolve_path(scope, path)?, path)));
            let external = resolved.filter(|(target, _)| target != scope);
            external.map(|(target, path)| (target.join("::"), path.join("::"))).collect()
        };
        self.0.iter().map(|(scope, module)| (scope.join("::"), list_dependencies(scope, module))).collect()
    }
}

fn find_layer(module: &str) -> &'static str {
    let is_within = |layer: &&str| format!("{module}::").starts_with(&format!("{layer}::"));
    let layers = LAYERS.iter().map(|(layer, _)| *layer).filter(is_within);
    layers.max_by_key(|layer| layer.len()).unwrap_or_else(|| panic!("{module} is in no layer of LAYERS"))
}

fn is_import_allowed(from: &str, to: &str) -> bool {
    let is_direct = from == to || to.starts_with(&format!("{from}::"));
    is_direct
        || LAYERS.iter().any(|(layer, lower)| *layer == from && lower.iter().any(|next| is_import_allowed(next, to)))
}

#[test]
fn imports_follow_the_layers() {
    let graph = SourceTree::read_sources().build_import_graph();
    assert!(graph["error"].contains_key("error::codes") && graph.values().map(BTreeMap::len).sum::<usize>() > 500);
    let mut violations = Vec::new();
    for (module, dependencies) in &graph {
        for (dependency, path) in dependencies {
            if !is_import_allowed(find_layer(module), find_layer(dependency)) {
                violations.push(format!("{module} imports {dependency} ({path})"));
            }
        }
    }
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

#[test]
fn no_file_is_in_an_import_cycle() {
    let graph = SourceTree::read_sources().build_import_graph();
    let mut cycles = BTreeMap::new();
    for start in graph.keys() {
        // Breadth first, so that the reported cycle is a shortest one.
        let mut visited = BTreeSet::new();
        let mut routes = std::collections::VecDeque::from([vec![start]]);
        while let Some(route) = routes.pop_front() {
            let dependencies = &graph[route[route.len() - 1]];
            if dependencies.contains_key(start) {
                let names: Vec<&str> = route.iter().chain([&start]).map(|module| module.as_str()).collect();
                cycles.entry(BTreeSet::from_iter(route)).or_insert(names.join(" -> "));
                break;
            }
            let unvisited = dependencies.keys().filter(|next| visited.insert(*next));
            routes.extend(unvisited.map(|next| [&route[..], &[next]].concat()));
        }
    }
    assert!(cycles.is_empty(), "\n{}", Vec::from_iter(cycles.into_values()).join("\n"));
}

#[test]
fn no_two_types_share_a_name() {
    let mut modules_by_type = BTreeMap::<_, Vec<_>>::new();
    for (path, module) in SourceTree::read_sources().0 {
        for name in module.type_names {
            modules_by_type.entry(name).or_default().push(path.join("::"));
        }
    }
    modules_by_type.retain(|_, modules| modules.len() > 1);
    assert!(modules_by_type.is_empty(), "{modules_by_type:?}");
}
