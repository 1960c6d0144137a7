// The browser's database of chats, which has room where `localStorage` has 5 MB.

import { PREFIX } from "../session/storage.js";

let opened;

function open() {
  const request = indexedDB.open(`${PREFIX}chats`, 1);
  request.onupgradeneeded = () => request.result.createObjectStore("chats");
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Resolves, once it is committed, to the result of the request that `use` makes. */
async function transact(mode, use) {
  const transaction = (await (opened ??= open())).transaction("chats", mode);
  const request = use(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const database = {
  get: (id) => transact("readonly", (chats) => chats.get(id)),
  all: () => transact("readonly", (chats) => chats.getAll()),
  put: (chat) => transact("readwrite", (chats) => chats.put(chat, chat.id)),
  delete: (ids) => transact("readwrite", (chats) => ids.map((id) => chats.delete(id))),
  clear: () => transact("readwrite", (chats) => chats.clear()),
};
