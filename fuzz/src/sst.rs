//! The input is an SST file. A seed's footer says "no checksums", so that changes get past them.

use std::io::{self, Cursor};

use tideline_codec::sst::{Reader, Writer};

use crate::Recording;

/// The footer starts with the kind of checksum.
const FOOTER_BYTES: usize = 53;

/// Reads the file to its end.
pub fn check(input: &[u8]) -> bool {
    let mut last: Option<Vec<u8>> = None;
    let outcome = for_each(input, |key, _| {
        assert!(last.replace(key.to_vec()).is_none_or(|last| *last < *key), "the keys do not ascend");
    });
    outcome.inspect_err(|error| assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{error}")).is_ok()
}

pub(crate) fn for_each(file: &[u8], mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
    let mut reader = Reader::open(Cursor::new(file))?;
    while let Some((key, value)) = reader.next_entry()? {
        visit(key, value);
    }
    Ok(())
}

/// A file of entries whose keys ascend.
pub(crate) fn write<'a>(entries: impl IntoIterator<Item = (&'a Vec<u8>, &'a Vec<u8>)>) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    entries.into_iter().for_each(|(key, value)| writer.add(key, value).unwrap());
    writer.finish().unwrap()
}

pub(crate) fn seeds(recording: &Recording) -> Vec<Vec<u8>> {
    let files = recording.snapshots().flat_map(|(_, files)| files).filter(|(family, _)| family != "lock");
    let both = |(_, file): (_, &[u8])| {
        let mut unchecked = file.to_vec();
        unchecked[file.len() - FOOTER_BYTES] = 0;
        [file.to_vec(), unchecked]
    };
    files.flat_map(both).collect()
}
