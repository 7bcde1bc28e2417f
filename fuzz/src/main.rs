//! Writes each target's seeds into a folder of its name, under the folder given as the argument.

use std::path::PathBuf;
use std::{fs, io};

use tideline_fuzz::{Recording, TARGETS};

fn main() -> io::Result<()> {
    let root = std::env::args_os().nth(1).ok_or_else(|| io::Error::other("usage: fuzz-seeds FOLDER"))?;
    for name in Recording::names()? {
        let recording = Recording::named(&name);
        for target in TARGETS {
            let folder = PathBuf::from(&root).join(target.name);
            fs::create_dir_all(&folder)?;
            for (number, seed) in target.seeds(&recording).iter().enumerate() {
                fs::write(folder.join(format!("{name}-{number}")), seed)?;
            }
        }
    }
    Ok(())
}
