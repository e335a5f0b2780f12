//! Points of style that clippy has no lint for.

use syn::{AttrStyle, Expr, Pat, Stmt, spanned::Spanned, visit::Visit};

use crate::source::{all_files, assert_none};

/// A crate's opening comment has room for its job, its invariants and its trade-offs only if it is this long.
const LEAST_CRATE_COMMENT_LINES: usize = 4;

/// The line of each packed statement, and how to write it instead.
#[derive(Default)]
struct PackedStatements(Vec<(usize, &'static str)>);

impl Visit<'_> for PackedStatements {
    fn visit_stmt(&mut self, statement: &Stmt) {
        let is_tuple = |value: &Expr| matches!(value, Expr::Tuple(_));
        let advice = match statement {
            Stmt::Local(binding) => {
                let pattern = if let Pat::Type(typed) = &binding.pat { &*typed.pat } else { &binding.pat };
                // `let (Some(a), Some(b)) = (x, y) else` is one test of two values.
                let is_packed = matches!(pattern, Pat::Tuple(_))
                    && binding
                        .init
                        .as_ref()
                        .is_some_and(|init| init.diverge.is_none() && is_tuple(&init.expr));
                is_packed.then_some("give each binding its own line")
            }
            Stmt::Expr(Expr::Assign(assignment), _)
                if is_tuple(&assignment.left) && is_tuple(&assignment.right) =>
            {
                Some("give each assignment its own line")
            }
            Stmt::Expr(Expr::MethodCall(call), _) if call.method == "for_each" => {
                Some("use `for` or `if let`")
            }
            _ => None,
        };
        if let Some(advice) = advice {
            self.0.push((statement.span().start().line, advice));
        }
        syn::visit::visit_stmt(self, statement);
    }
}

fn packed_statements(file: &syn::File) -> Vec<(usize, &'static str)> {
    let mut found = PackedStatements::default();
    found.visit_file(file);
    found.0
}

#[test]
fn no_statements_are_packed_to_save_lines() {
    let mut findings = Vec::new();
    for file in all_files() {
        for (line, advice) in packed_statements(&file.syntax) {
            findings.push(format!("{}:{line}: {advice}", file.path.display()));
        }
    }
    assert_none(&findings);
}

#[test]
fn packed_statements_are_told_from_destructuring() {
    let sample = "fn f() {
        let (a, b) = (1, 2);
        let (a, b) = pair();
        let (Some(a), Some(b)) = (a, b) else { return };
        (a, b) = (3, 4);
        maybe.into_iter().for_each(drop);
    }";
    let found = packed_statements(&syn::parse_file(sample).unwrap());
    assert_eq!(found.iter().map(|(line, _)| *line).collect::<Vec<_>>(), [2, 5, 6]);
}

#[test]
fn every_file_opens_with_what_it_does_and_every_crate_with_its_design() {
    let mut findings = Vec::new();
    for file in all_files() {
        let is_comment = |attribute: &&syn::Attribute| {
            matches!(attribute.style, AttrStyle::Inner(_)) && attribute.path().is_ident("doc")
        };
        let lines = file.syntax.attrs.iter().filter(is_comment).count();
        let is_crate = file.path.ends_with("src/lib.rs") || file.path.ends_with("src/main.rs");
        if lines == 0 {
            findings
                .push(format!("{}: open with a comment that says what the file does", file.path.display()));
        } else if is_crate && lines < LEAST_CRATE_COMMENT_LINES {
            findings.push(format!("{}: say the crate's job, invariants and trade-offs", file.path.display()));
        }
    }
    assert_none(&findings);
}
