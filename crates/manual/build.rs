//! Makes a test of each Rust block in the README and the manual. `tests/snippets.rs` gives them
//! their surroundings, so that the pages need no hidden lines.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

fn main() -> io::Result<()> {
    let (readme, docs) = (Path::new("../../README.md"), Path::new("../../docs"));
    println!(
        "cargo::rerun-if-changed={}\ncargo::rerun-if-changed={}",
        readme.display(),
        docs.display()
    );
    let mut pages = vec![readme.to_owned()];
    for entry in fs::read_dir(docs)? {
        pages.extend(
            Some(entry?.path())
                .filter(|path| path.extension().is_some_and(|ending| ending == "md")),
        );
    }

    let mut tests = String::new();
    for page in pages {
        let (text, stem) =
            (fs::read_to_string(&page)?, page.file_stem().unwrap_or_default().to_string_lossy());
        let mut events = Parser::new(&text).into_offset_iter();
        while let Some((event, range)) = events.next() {
            let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) = event else {
                continue;
            };
            let (true, Some((Event::Text(code), _))) =
                (language.starts_with("rust"), events.next())
            else {
                continue;
            };
            let name = format!(
                "{}_line_{}",
                stem.to_lowercase().replace('-', "_"),
                text[..range.start].lines().count() + 1
            );
            let code = code.replace("\"redis://cache.internal\"", "&url");
            let flavour = if code.contains(".await") { "async" } else { "blocking" };
            tests += &format!(
                "snippet!({flavour} {name}(url, locks, pool, redis, message) {{\n{code}}});\n"
            );
        }
    }
    fs::write(
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("snippets.rs"),
        tests,
    )
}
