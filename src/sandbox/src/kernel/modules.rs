//! Finds kernel modules and what they depend on. It asks the modules themselves, because a package
//! that was only unpacked has no `modules.dep`.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use jumpjack_error::{Context, Error, Result};
use walkdir::WalkDir;

/// Modules that ask for another at run time, where a guest of ours has no modprobe to answer.
const SOFT_DEPENDENCIES: [(&str, &str); 2] =
    [("ext4", "crc32c_generic"), ("libcrc32c", "crc32c_generic")];

/// A module, decompressed.
pub struct Module {
    /// Without its extension, and with `_` for `-`.
    pub name: String,
    /// The ELF file.
    pub image: Vec<u8>,
}

impl Module {
    /// The release of the kernel that it was built for.
    pub fn release(&self) -> Option<&str> {
        self.info("vermagic").ok()?.split(' ').next()
    }

    fn dependencies(&self) -> Result<Vec<String>> {
        let names = self.info("depends")?.split(',');
        Ok(names
            .filter(|name| !name.is_empty())
            .map(canonical_name)
            .collect())
    }

    /// The other names by which the kernel asks for it.
    pub fn aliases(&self) -> Result<Vec<String>> {
        Ok(self.infos("alias")?.map(canonical_name).collect())
    }

    fn info<'a>(&'a self, key: &'a str) -> Result<&'a str> {
        (self.infos(key)?.next())
            .ok_or_else(|| Error::new(format!("its .modinfo section has no \"{key}\"")))
    }

    fn infos<'a>(&'a self, key: &'a str) -> Result<impl Iterator<Item = &'a str>> {
        let elf = Elf::parse(&self.image).map_err(Error::new)?;
        let section = (elf.section_headers.iter())
            .find(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(".modinfo"))
            .and_then(|section| self.image.get(section.file_range()?));
        let entries = section.unwrap_or_default().split(|byte| *byte == 0);
        Ok(entries.filter_map(move |entry| {
            str::from_utf8(entry)
                .ok()?
                .strip_prefix(key)?
                .strip_prefix('=')
        }))
    }
}

/// The modules under one folder. A folder that does not exist has none.
pub struct ModuleFolder {
    files: HashMap<String, PathBuf>,
}

impl ModuleFolder {
    pub fn scan(folder: &Path) -> Self {
        let paths = WalkDir::new(folder)
            .sort_by_file_name()
            .into_iter()
            .flatten();
        let files = paths
            .filter_map(|entry| {
                Some((module_name(entry.file_name().to_str()?)?, entry.into_path()))
            })
            .collect();
        Self { files }
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The modules whose paths in the kernel's tree begin with one of `places`.
    pub fn names_under(&self, places: &[&str]) -> Vec<&str> {
        let places: Vec<_> = places.iter().map(|it| format!("/kernel/{it}")).collect();
        let is_there = |path: &Path| places.iter().any(|it| path.to_string_lossy().contains(it));
        let found = self.files.iter().filter(|(_, path)| is_there(path));
        found.map(|(name, _)| name.as_str()).collect()
    }

    /// Reads the modules `names` and all that they need, in an order in which they can be loaded.
    pub fn read(&self, names: &[&str]) -> Result<Vec<Module>> {
        let (mut seen, mut ordered) = (HashSet::new(), Vec::new());
        for name in names {
            self.visit(name, &mut seen, &mut ordered)?;
        }
        Ok(ordered)
    }

    fn visit(
        &self,
        name: &str,
        seen: &mut HashSet<String>,
        ordered: &mut Vec<Module>,
    ) -> Result<()> {
        if !seen.insert(name.to_owned()) {
            return Ok(());
        }
        let path = (self.files.get(name))
            .ok_or_else(|| Error::new(format!("the module {name} is missing")))?;
        let unreadable = || format!("cannot read the module {path:?}");
        let module = Module {
            name: name.to_owned(),
            image: read_image(path).context(unreadable)?,
        };
        let mut dependencies = module.dependencies().context(unreadable)?;
        // One that is not there is built in.
        let soft = SOFT_DEPENDENCIES
            .iter()
            .filter(|(user, used)| *user == name && self.has(used));
        dependencies.extend(soft.map(|(_, used)| used.to_string()));
        for dependency in dependencies {
            self.visit(&dependency, seen, ordered)
                .context(|| format!("{name} needs {dependency}"))?;
        }
        ordered.push(module);
        Ok(())
    }
}

fn read_image(path: &Path) -> Result<Vec<u8>> {
    Ok(jumpjack_rando::prepare::unpack(&fs::read(path)?)?)
}

fn module_name(file_name: &str) -> Option<String> {
    let endings = [".ko", ".ko.xz", ".ko.gz", ".ko.zst"];
    endings
        .iter()
        .find_map(|ending| file_name.strip_suffix(ending))
        .map(canonical_name)
}

/// Linux takes `-` and `_` in a module's name for the same.
fn canonical_name(name: &str) -> String {
    name.replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_named_after_its_file() {
        assert_eq!(module_name("kvm-amd.ko.xz").as_deref(), Some("kvm_amd"));
        assert_eq!(module_name("9p.ko").as_deref(), Some("9p"));
        assert_eq!(module_name("9p.ko.cmd"), None);
    }

    #[test]
    fn a_damaged_module_is_named() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cut.ko"), b"\x7fELF\x02").unwrap();
        let error = ModuleFolder::scan(folder.path())
            .read(&["cut"])
            .err()
            .unwrap();
        assert!(error.to_string().contains("cut.ko"), "{error}");
    }
}
