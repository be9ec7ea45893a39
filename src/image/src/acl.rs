//! POSIX access control lists: from the forms that tars and Linux give, to that of ext4.

use std::collections::{BTreeMap, HashMap};

// The tags, in the order that a list must have.
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

/// The rights of each tag, and for a named user or group of each number.
pub struct Acl(BTreeMap<(u16, Option<u32>), u16>);

/// The numbers of an image's own users and groups.
#[derive(Default)]
pub struct Accounts(HashMap<(u16, String), u32>);

impl Accounts {
    /// From the contents of `/etc/passwd` and `/etc/group`. A name's first line counts.
    pub fn parse(passwd: &[u8], group: &[u8]) -> Self {
        let mut numbers = HashMap::new();
        for (tag, bytes) in [(USER, passwd), (GROUP, group)] {
            for line in String::from_utf8_lossy(bytes).lines().rev() {
                let mut fields = line.split(':');
                let account = fields.next().zip(fields.nth(1).map(str::parse));
                if let Some((name, Ok(number))) = account {
                    numbers.insert((tag, name.into()), number);
                }
            }
        }
        Self(numbers)
    }
}

impl Acl {
    /// From the value of the extended attribute.
    pub fn from_bytes(value: &[u8]) -> Option<Self> {
        let (entries, []) = value.strip_prefix(&2_u32.to_le_bytes())?.as_chunks::<8>() else {
            return None;
        };
        let entry = |&[a, b, c, d, id @ ..]: &[u8; 8]| {
            let (tag, rights) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
            let id = matches!(tag, USER | GROUP).then(|| u32::from_le_bytes(id));
            ((tag, id), rights)
        };
        Self(entries.iter().map(entry).collect()).checked()
    }

    /// From entries such as `user:ada:r--`. One for a name that the image lacks grants nobody anything.
    pub fn from_text(text: &[u8], accounts: &Accounts) -> Option<Self> {
        let mut entries = BTreeMap::new();
        for entry in str::from_utf8(text).ok()?.split([',', '\n']) {
            let entry = entry.split('#').next()?.trim();
            let fields: Vec<_> = entry.trim_start_matches("default:").split(':').collect();
            let (kind, name, letters) = match fields[..] {
                [""] => continue,
                [kind, letters] => (kind, "", letters),
                // bsdtar and star add the number.
                [kind, _, letters, name] | [kind, name, letters] => (kind, name, letters),
                _ => return None,
            };
            let tag = match (kind.chars().next()?, name.is_empty()) {
                ('u', true) => OWNER,
                ('u', false) => USER,
                ('g', true) => OWNING_GROUP,
                ('g', false) => GROUP,
                ('m', true) => MASK,
                ('o', true) => OTHERS,
                _ => return None,
            };
            let id = (name.parse().ok()).or_else(|| accounts.0.get(&(tag, name.into())).copied());
            let bit = |letter, bit: u16| bit * u16::from(letters.contains(letter));
            if name.is_empty() || id.is_some() {
                entries.insert((tag, id), bit('r', 4) | bit('w', 2) | bit('x', 1));
            }
        }
        Self(entries).checked()
    }

    fn checked(self) -> Option<Self> {
        let has = |tag| self.0.contains_key(&(tag, None));
        let is_sound = |(&(tag, id), &rights): (&(u16, Option<u32>), &u16)| {
            tag.is_power_of_two() && tag <= OTHERS && rights < 8 && (id.is_none() || has(MASK))
        };
        let is_whole = self.0.is_empty() || [OWNER, OWNING_GROUP, OTHERS].into_iter().all(has);
        (is_whole && self.0.iter().all(is_sound)).then_some(self)
    }

    /// The most that it grants to any group or named user.
    pub fn mask(&self) -> Option<u32> {
        self.0.get(&(MASK, None)).copied().map(u32::from)
    }

    /// Does what chmod does to an access list. One that then says no more than the mode is emptied.
    pub fn with_mode(mut self, mode: u32) -> Self {
        if !self.0.contains_key(&(MASK, None)) {
            return Self(BTreeMap::new());
        }
        for (tag, shift) in [(OWNER, 6), (MASK, 3), (OTHERS, 0)] {
            self.0.insert((tag, None), (mode >> shift & 7) as u16);
        }
        self
    }

    /// Nothing, for an empty list.
    pub fn to_ext4(&self) -> Option<Vec<u8>> {
        let mut bytes = 1_u32.to_le_bytes().to_vec();
        for (&(tag, id), rights) in &self.0 {
            bytes.extend(tag.to_le_bytes().into_iter().chain(rights.to_le_bytes()));
            bytes.extend(id.into_iter().flat_map(u32::to_le_bytes));
        }
        (!self.0.is_empty()).then_some(bytes)
    }
}
