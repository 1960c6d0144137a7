// The ways in which an answer is served, in words for people who have never heard of a cache.

export const SERVED = {
  miss: { label: "Fresh answer", meaning: "The model wrote this answer just now." },
  exact: {
    label: "From cache",
    meaning: "The same question was answered before, from the same documents.",
  },
  semantic: {
    label: "Similar question",
    meaning: "A question with the same meaning was answered before, from the same documents.",
  },
  coalesced: { label: "Shared answer", meaning: "The same question was already being answered." },
  bypass: {
    label: "Not cached",
    meaning: "The model wrote this answer just now, and it is not kept.",
  },
};

export const MODES = { full: "All documents", retrieval: "Best passages" };

export const isGenerated = (cache) => cache === "miss" || cache === "bypass";
