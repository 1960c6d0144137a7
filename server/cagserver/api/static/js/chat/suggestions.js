// The questions that an empty chat suggests, only while the sample handbook is what is loaded.

const SAMPLE_QUESTIONS = [
  "What is the daily meal allowance?",
  "What is the hotel limit per night?",
  "How long is parental leave?",
];

const SAMPLE_FILES = [
  "about.md",
  "conduct.md",
  "customer-support.txt",
  "expenses.md",
  "it-and-security.md",
  "pay-and-benefits.md",
  "time-off.md",
  "working-here.md",
];

export function sampleQuestions(paths) {
  const isSample =
    paths.length === SAMPLE_FILES.length && SAMPLE_FILES.every((path) => paths.includes(path));
  return isSample ? SAMPLE_QUESTIONS : [];
}
