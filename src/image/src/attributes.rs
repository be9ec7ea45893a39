//! Extended attributes, and the block of an ext4 that holds a file's.

use std::collections::BTreeMap;

use jumpjack_error::Result;
use libc::{S_IFDIR, S_IFLNK, S_IFREG};

use crate::acl::{Accounts, Acl};
use crate::blocks::{BLOCK, put};
use crate::tree::Node;
use crate::{damaged, quoted, too_large};

pub const CAPABILITIES: &[u8] = b"security.capability";
const ACLS: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
/// The pax records in which `tar --acls` has those. Their names are looked up once the tree is whole.
pub const ACL_TEXTS: [&[u8]; 2] = [b"SCHILY.acl.access", b"SCHILY.acl.default"];
/// Where the count of the files that share a block lies in it.
pub const REFERENCES: usize = 4;
const HEADER: usize = 32;
const ENTRY: usize = 16;

/// ext4 has a number for the start of a name, and sorts by that, the rest's length and the rest.
type Stored<'a> = BTreeMap<(u8, usize, &'a [u8]), Vec<u8>>;

/// Has the mode show the mask of a list that came as text. bsdtar puts the group's own rights there.
pub fn apply_mask(node: &mut Node) {
    let text =
        (node.attributes.get(ACL_TEXTS[0])).filter(|_| !node.attributes.contains_key(ACLS[0]));
    if let Some(mask) = text.and_then(|it| Acl::from_text(it, &Accounts::default())?.mask()) {
        node.mode = node.mode & !0o070 | mask << 3;
    }
}

/// Gives a new file the default list of its folder, as Linux does when containerd unpacks it.
pub fn inherit(node: &mut Node, folder: &Node) {
    let Some(default) = folder.attributes.get(ACLS[1]) else {
        return;
    };
    let kinds = ACLS.into_iter().zip(ACL_TEXTS);
    for (name, text) in kinds.take(1 + usize::from(node.is(S_IFDIR))) {
        if !node.attributes.contains_key(text) {
            (node.attributes.entry(name.into())).or_insert_with(|| default.clone());
        }
    }
}

/// Nothing, if `node` has no attribute that Linux would let it have.
pub fn block(node: &Node, accounts: &Accounts) -> Result<Option<Vec<u8>>> {
    let stored = stored(node, accounts)?;
    if stored.is_empty() {
        return Ok(None);
    }
    let (mut block, mut entry, mut values) = (vec![0; BLOCK], HEADER, BLOCK);
    put::<4>(&mut block, 0, 0xea02_0000_u32);
    // How many blocks this is.
    put::<4>(&mut block, 8, 1_u32);
    for ((namespace, _, name), value) in stored {
        let next = entry + ENTRY + name.len().next_multiple_of(4);
        let padded = value.len().next_multiple_of(4);
        // Four zeros end the entries.
        if next + 4 + padded > values {
            let cause = "its extended attributes take more than the limit of 4 KiB";
            return Err(too_large(cause));
        }
        values -= padded;
        block[values..][..value.len()].copy_from_slice(&value);
        block[entry + ENTRY..][..name.len()].copy_from_slice(name);
        let hash = hash(name, &block[values..][..padded]);
        put::<1>(&mut block, entry, name.len() as u64);
        put::<1>(&mut block, entry + 1, namespace);
        put::<2>(&mut block, entry + 2, (values % BLOCK) as u64);
        put::<4>(&mut block, entry + 8, value.len() as u64);
        put::<4>(&mut block, entry + 12, hash);
        entry = next;
    }
    Ok(Some(block))
}

fn hash(name: &[u8], value: &[u8]) -> u32 {
    let of_name = (name.iter()).fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
    let words = value.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    words.fold(of_name, |hash, word| hash.rotate_left(16) ^ word)
}

fn stored<'a>(node: &'a Node, accounts: &Accounts) -> Result<Stored<'a>> {
    let malformed = |name| damaged(format!("its attribute {} is malformed", quoted(name)));
    let mut stored = Stored::new();
    for (name, value) in &node.attributes {
        let mut parts = name.splitn(2, |&byte| byte == b'.');
        let (namespace, rest) = match (parts.next(), parts.next()) {
            (Some(b"user"), Some(rest)) if node.is(S_IFREG) || node.is(S_IFDIR) => (1, rest),
            // It would give orders to the overlay that the guest puts on its root.
            (_, Some(rest)) if name.starts_with(b"trusted.") && rest.starts_with(b"overlay.") => {
                continue;
            }
            (Some(b"trusted"), Some(rest)) => (4, rest),
            (Some(b"security"), Some(rest)) => (6, rest),
            _ => continue,
        };
        let is_bad_capability = name == CAPABILITIES && ![12, 20, 24].contains(&value.len());
        if rest.is_empty() || name.len() > 255 || name.contains(&0) || is_bad_capability {
            return Err(malformed(name));
        }
        stored.insert((namespace, rest.len(), rest), value.clone());
    }
    let may_have = [!node.is(S_IFLNK), node.is(S_IFDIR)];
    for kind in (0..2_u8).filter(|&kind| may_have[usize::from(kind)]) {
        let [name, text] = [ACLS, ACL_TEXTS].map(|names| names[usize::from(kind)]);
        let acl = match (node.attributes.get(name), node.attributes.get(text)) {
            (Some(value), _) if !value.is_empty() => Acl::from_bytes(value),
            (_, Some(text)) => Acl::from_text(text, accounts),
            _ => continue,
        };
        let acl = acl.ok_or_else(|| malformed(name))?;
        let acl = if kind == 0 {
            acl.with_mode(node.mode)
        } else {
            acl
        };
        stored.extend((acl.to_ext4()).map(|value| ((2 + kind, 0, &b""[..]), value)));
    }
    Ok(stored)
}
