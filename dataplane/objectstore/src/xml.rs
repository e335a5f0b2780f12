//! Picking elements out of an answer by name. S3's look-alikes differ in their roots and namespaces, so no schema is used.

use quick_xml::{Reader, escape::unescape, events::Event};

/// The markup inside each element of that name, up to the first place where the document is not XML.
pub fn elements(xml: &[u8], name: &str) -> Vec<Vec<u8>> {
    let mut reader = Reader::from_str(str::from_utf8(xml).unwrap_or_default());
    let mut found = Vec::new();
    loop {
        match reader.read_event() {
            Ok(Event::Start(start)) if start.local_name().as_ref() == name => {
                let Ok(inside) = reader.read_to_end(start.name()) else { return found };
                found.push(xml[inside.start as usize..inside.end as usize].to_vec());
            }
            Ok(Event::Eof) | Err(_) => return found,
            Ok(_) => {}
        }
    }
}

/// The text of the first element of that name.
pub fn text(xml: &[u8], name: &str) -> Option<String> {
    let inside = String::from_utf8(elements(xml, name).into_iter().next()?).ok()?;
    Some(unescape(inside.trim()).ok()?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_found_at_any_depth_and_text_is_unescaped() {
        let page = br#"<?xml version="1.0"?><Page xmlns="x"><Part><ETag>&quot;a&#34;&amp;lt;</ETag></Part><Part/><Part>2</Part></Page>"#;
        assert_eq!(text(page, "ETag").unwrap(), "\"a\"&lt;");
        assert_eq!(elements(page, "Part").last().unwrap(), b"2");
        assert_eq!(text(page, "Code"), None);
        assert_eq!(text(b"\xff<Code>x</Code>", "Code"), None);
        assert_eq!(text(b"<Code>cut short", "Code"), None);
    }
}
