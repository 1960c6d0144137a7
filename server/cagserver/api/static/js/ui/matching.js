// Finds names as people type them: "policy 437" finds policy-437.md, and "cafe" finds Café.

/** Letters that Unicode does not take apart into a plain one and an accent. */
const PLAIN = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ı: "i", ς: "σ" };

export function folded(text) {
  const bare = text.normalize("NFKD").toLowerCase().replace(/\p{M}/gu, "");
  return bare.replace(/[ßæœøłđıς]/g, (letter) => PLAIN[letter]);
}

const wordsOf = (text) => folded(text).match(/[\p{L}\p{N}]+/gu) ?? [];

/** Returns `find(query)`, which gives the items that hold all its words, whole words first. */
export function finderIn(items, textOf) {
  let entries;
  return (query) => {
    const wanted = wordsOf(query);
    if (!wanted.length) return items.filter((item) => textOf(item).includes(query.trim()));
    entries ??= items.map((item) => {
      const words = wordsOf(textOf(item));
      return { item, words, joined: words.join("") };
    });
    const wholeWords = ({ words }) => wanted.filter((word) => words.includes(word)).length;
    return entries
      .filter(({ joined }) => wanted.every((word) => joined.includes(word)))
      .sort((a, b) => wholeWords(b) - wholeWords(a))
      .map(({ item }) => item);
  };
}
